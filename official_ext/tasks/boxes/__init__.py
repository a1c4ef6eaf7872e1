"""What every detector shares: the letterbox, suppression and COCO's scores.

NumPy box geometry is in `kinds.box_geometry`, and overlaps with gradients are in `losses`.
"""

from official_ext.tasks.boxes.matching import Matches, match
from official_ext.tasks.boxes.scores import SCORE_NAMES, coco_scores
from official_ext.tasks.boxes.suppression import SuppressionConfig, suppress

__all__ = ["SCORE_NAMES", "Matches", "SuppressionConfig", "coco_scores", "match", "suppress"]
