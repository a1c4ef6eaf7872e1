# Short form: --experiment=detect_keypoints --recipe=gpu. Copy this file, and add the keys that you change.
experiment: detect_keypoints
recipe: gpu
