"""What every detector shares: the letterbox, suppression and COCO's scores.

NumPy box geometry is in `kinds.box_geometry`, and overlaps with gradients are in `losses`.
"""

from official_ext.evaluation.average_precision import SCORE_NAMES, Matches, coco_scores, match
from official_ext.tasks.boxes.suppression import SuppressionConfig, suppress, suppress_with_indices

__all__ = ["SCORE_NAMES", "Matches", "SuppressionConfig", "coco_scores", "match", "suppress", "suppress_with_indices"]
