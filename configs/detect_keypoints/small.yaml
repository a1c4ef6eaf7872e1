# Short form: --experiment=detect_keypoints --recipe=small. Copy this file, and add the keys that you change.
experiment: detect_keypoints
recipe: small
