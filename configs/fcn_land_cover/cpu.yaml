# Short form: --experiment=fcn_land_cover --recipe=cpu. Copy this file, and add the keys that you change.
experiment: fcn_land_cover
recipe: cpu
