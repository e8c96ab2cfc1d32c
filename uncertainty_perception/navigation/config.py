"""The parameters of navigation_node."""

from pydantic import Field

from uncertainty_perception.core.extrinsics import GroundConfig

MIN_CELL_SIZE_M, MAX_CELLS_PER_RANGE = 0.05, 160


class NavigationConfig(GroundConfig, frozen=True):
    robot_height: float = Field(
        default=1.5, gt=0, le=100, description="Height in meters above which nothing is marked."
    )
    max_range: float = Field(
        default=8.0,
        ge=0.5,
        le=200,
        description="Range in meters of obstacles, free_space, scan and occupancy.",
    )
    min_confidence: float = Field(
        default=0.5, ge=0, le=1, description="Confidence below which a label counts as uncertain."
    )
    hold_time: float = Field(
        default=0.5,
        ge=0,
        le=10,
        description="Seconds after an obstacle was last seen during which it is not cleared.",
    )
    timeout: float = Field(
        default=1.0, gt=0, le=600, description="Seconds without a frame's maps that raise not_sure."
    )
    crawl: float = Field(
        default=10.0, ge=1, le=100, description="Speed limit in percent while not_sure is true."
    )
    cameras: int = Field(
        default=1,
        ge=1,
        le=100,
        description="Number of cameras that must vote before the speed limit exceeds crawl.",
    )

    @property
    def cell_size(self) -> float:
        """Meters. Cells grow with a long `max_range`, so that the grid's cost stays bounded."""
        return max(MIN_CELL_SIZE_M, self.max_range / MAX_CELLS_PER_RANGE)
