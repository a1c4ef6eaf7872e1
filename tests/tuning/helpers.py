from official_ext.common import safe_yaml
from official_ext.tuning import sweep_file
from official_ext.tuning.plan import Layers, Plan
from tests import tiny

DECAY = {"task.weight_decay": {"uniform": [0, 1]}}


def write(folder, space=DECAY, overrides=None, **settings):
    """A sweep file for a tiny FCN."""
    overrides = tiny.settings("fcn_land_cover", **(overrides or {}))
    document = {"experiment": "fcn_land_cover", "params_override": overrides, "trials": 2, "space": space, **settings}
    (folder / "sweep.yaml").write_text(safe_yaml.dump(document))
    return folder / "sweep.yaml"


def plan_of(folder, *arguments, **settings):
    file = sweep_file.read(write(folder, *arguments, **settings))
    return Plan.checked(file, Layers.read(file, [], None), [])
