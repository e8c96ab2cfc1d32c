"""Validated configuration, using only the API that pydantic 1 and 2 share.

rosdep installs Ubuntu's pydantic 1, and pip installs pydantic 2.
"""

import json
import reprlib
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from uncertainty_perception.core.errors import PerceptionError

ConfigT = TypeVar("ConfigT", bound="Config")


class Config(BaseModel, extra="forbid", frozen=True):
    """Base class for configuration. Instances are immutable: use `replace`."""

    @classmethod
    def from_mapping(cls: type[ConfigT], values: Any, origin: object) -> ConfigT:
        """Validate a dictionary of field values.

        Raises:
            PerceptionError: A field is invalid. The message gives `origin`, the field, the
                violated constraint and the value received.
        """
        if not isinstance(values, dict):
            raise PerceptionError(
                f"{origin}: expected a mapping of names to values, got {reprlib.repr(values)}"
            )
        values = {str(name): value for name, value in values.items()}
        try:
            return cls(**values)
        except ValidationError as error:
            details = error.errors()[0]
            message = f"{origin}: {'.'.join(map(str, details['loc']))}: {details['msg']}"
            if not details["type"].endswith("missing"):
                message += f", got {reprlib.repr(_get_nested_value(values, details['loc']))}"
            raise PerceptionError(message) from None

    def replace(self: ConfigT, **overrides: Any) -> ConfigT:
        """Return a validated copy in which `overrides` replace the fields of those names."""
        return self.from_mapping({**dict(self), **overrides}, type(self).__name__)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as nested dictionaries and lists."""
        return json.loads(json.dumps(self, default=dict))

    @classmethod
    def get_descriptions(cls) -> dict[str, str]:
        """Return each field's description, by field name."""
        fields: Any = getattr(cls, "model_fields", None) or cls.__fields__
        return {
            name: getattr(field, "field_info", field).description for name, field in fields.items()
        }


def _get_nested_value(value: Any, location: tuple[int | str, ...]) -> Any:
    """Return the input at an error's `location`, since pydantic 1 does not report it."""
    for key in location:
        try:
            value = value[key]
        except (LookupError, TypeError):  # pydantic 2 appends the name of a union's member type
            break
    return value
