import copy
import dataclasses
import pickle

import pytest

from official_ext import UserError, config
from official_ext.common.registry import Registry
from official_ext.config.assign import Layer, Unparsed, settle

ENGINES = Registry("engine")


@dataclasses.dataclass
class Engine(config.Choice):
    registry = ENGINES


@dataclasses.dataclass
class Petrol(Engine):
    cylinders: int = config.setting(4, "Cylinders.", minimum=1)
    power: int = 100


@dataclasses.dataclass
class Electric(Engine):
    volts: int = 400
    power: int = 200


for name, block in {"petrol": Petrol, "diesel": Petrol, "electric": Electric, "pedals": None}.items():
    ENGINES.add(name, print, block)


@dataclasses.dataclass
class Car(config.Config):
    engine: Engine = config.section(lambda: Engine.of("petrol", power=90))


def engine_after(*documents):
    car, layers = Car(), [Layer(f"file{number}") for number in range(len(documents))]
    for layer, values in zip(layers, documents, strict=True):
        layer.apply(car, values)
    settle(layers)
    return car.engine.as_dict()


@pytest.mark.parametrize(
    ("documents", "expected"),
    [
        ([{"engine.type": Unparsed("electric")}], {"type": "electric", "volts": 400, "power": 200}),
        ([{"engine.type": "pedals"}], {"type": "pedals"}),
        ([{"engine.type": "diesel"}], {"type": "diesel", "cylinders": 4, "power": 90}),
        ([{"engine": {"volts": 12, "type": "electric"}}], {"type": "electric", "volts": 12, "power": 200}),
        ([{"engine.volts": 12}, {"engine.type": "electric"}], {"type": "electric", "volts": 12, "power": 200}),
        (
            [{"engine": {"type": "petrol", "cylinders": 8, "power": 1}}, {"engine.type": "electric"}],
            {"type": "electric", "volts": 400, "power": 200},
        ),
        (
            [{"engine": {"type": "electric", "power": 1}}, {"engine.type": "petrol"}],
            {"type": "petrol", "cylinders": 4, "power": 90},
        ),
    ],
)
def test_the_last_type_decides_the_keys(documents, expected, capsys):
    assert engine_after(*documents) == expected
    assert not capsys.readouterr().err


def test_a_key_of_another_part_is_warned_of(capsys):
    assert "volts" not in engine_after({"engine.volts": 12})
    assert "file0: engine.volts has no effect while engine.type is petrol" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"engine.type": "electrik"}, "file1: engine.type: 'electrik' is not a registered engine. Did you mean 'elec"),
        ({"engine.cylinder": 2}, "file1: engine.cylinder: unknown key. Did you mean 'cylinders'"),
        ({"engine.cylinders": 0}, "file1: engine.cylinders: 0 is too small"),
    ],
)
def test_errors_name_their_layer(values, message):
    with pytest.raises(UserError, match=message):
        engine_after({}, values, {"engine.power": 5})


def test_model_gardens_ways_of_setting_choose_too():
    car = Car({"engine": {"type": "electric", "volts": 12}})
    assert pickle.loads(pickle.dumps(car)).engine == copy.deepcopy(car).engine == Electric(type="electric", volts=12)
    car.engine.type = "petrol"
    assert car.engine == Petrol(type="petrol")


def test_a_name_is_taken_once():
    ENGINES.add("pedals", print)
    with pytest.raises(UserError, match="'pedals' is already registered"):
        ENGINES.register("pedals")(len)
