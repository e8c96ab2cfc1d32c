"""The graph's tensor names in code. `migration.py` maps them to the stored names.

With T samples per member, S samples in total, K classes and maps of h × w pixels, the outputs are:

- `feature_statistics`: (F,) float32.
- `degradation`: (2, rows, columns) float32, if the model has a degradation head.
- `class_logits`: (S, K, rows, columns) float32, if the manifest's `has_logits` is true.
- `upsampling_weights`: (rows, columns, factor², 9) float32, if the model has an upsampler.
- `labels`: (h, w) integers.
- `label_confidence`, `label_aleatoric`, `label_epistemic`: (h, w) float32; entropies in nats.
- `depth`: (h, w) float32, in meters for the training camera.
- `log_depth_aleatoric_variance`, `log_depth_epistemic_variance`: (h, w) float32.
"""

IMAGE = "image"  # (H, W, 3) uint8 RGB
HEAD_DROPOUT_MASKS = "head_dropout_masks"  # (T, member count × channels) float32
TRUNK_DROPOUT_MASKS = "trunk_dropout_masks"  # (T, trunk channels) float32
LOGIT_SCALES = "logit_scales"  # (K,) float32
LOGIT_BIASES = "logit_biases"  # (K,) float32
INPUT_NAMES = (IMAGE, HEAD_DROPOUT_MASKS, TRUNK_DROPOUT_MASKS, LOGIT_SCALES, LOGIT_BIASES)

CLASS_LOGITS, UPSAMPLING_WEIGHTS = "class_logits", "upsampling_weights"
