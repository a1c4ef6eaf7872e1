"""The keys that every experiment has. A task adds its own by subclassing TaskConfig."""

import copy
import dataclasses
import functools
import typing
from typing import Any

from official.core import config_definitions as garden

from official_ext.common.registry import AUTO, READERS
from official_ext.config.auto import AutoConfig
from official_ext.config.fields import Choice, Config, keys_of, section, setting
from official_ext.kinds import tiler


@dataclasses.dataclass
class FormatConfig(Choice):
    """A reader's options are a plain dataclass, so that its module needs no TensorFlow. Its block is made from that."""

    registry = READERS

    type: str = setting(AUTO, "The reader; `auto` lets the files decide. `task.data.format=NAME` is short for it.")

    @classmethod
    def block_class(cls, name: str, key: str = "type") -> Any:
        options = None if name == AUTO else READERS.require(name, key).config
        return _block_class(options) if options else FormatConfig

    def options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in keys_of(self) if name != "type"}

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(FormatConfig.of, self.type, **copy.deepcopy(self.options())), ()


@functools.cache
def _block_class(options: Any) -> Any:
    hints = typing.get_type_hints(options)
    fields = [(field.name, hints[field.name], copy.copy(field)) for field in dataclasses.fields(options)]
    return dataclasses.make_dataclass(options.__name__, fields, bases=(FormatConfig,))


SWAP_HORIZONTAL_HELP = "Pairs of class names that change places in a horizontal flip, as `[[left_eye, right_eye]]`."
SWAP_VERTICAL_HELP = "Pairs of class names that change places in a vertical flip."


@dataclasses.dataclass
class FlipsConfig(Config):
    """Changes that only rearrange the pixels."""

    flip_horizontal: bool = setting(True, "Mirror half of the images left to right.")
    flip_vertical: bool = setting(False, "Mirror half of the images top to bottom.")
    quarter_turns: bool = setting(False, "Turn by a random multiple of 90 degrees, as suits views from above.")
    swap_horizontal: list[list[str | int]] = setting([], SWAP_HORIZONTAL_HELP)
    swap_vertical: list[list[str | int]] = setting([], SWAP_VERTICAL_HELP)


@dataclasses.dataclass
class AugmentationConfig(FlipsConfig):
    """Random changes to training images."""

    scale: list[float] = setting([1.0, 1.0], "Least and most zoom; above 1 is a random crop.", minimum=0.05, length=2)
    shift: float = setting(0.0, "Further shift, as a share of the size: pad and crop.", minimum=0, maximum=0.5)
    rotation: float = setting(0.0, "Most degrees to turn by.", minimum=0, maximum=180)
    color: float = setting(0.0, "Most change of brightness, contrast and saturation.", minimum=0, maximum=1)


STRATEGIES = ("mirrored", "one_device", "horovod", "multi_worker_mirrored", "parameter_server")


@dataclasses.dataclass
class DataConfig(garden.DataConfig):
    """One split."""

    input_path: str | list[str] = setting("", "Files, folders or globs to read when there is no `--data`.")
    tfds_name: str = setting("", "The TFDS data set to read when there is no `--data` or `input_path`.")
    tfds_split: str = setting("", "Its TFDS split.")
    tfds_data_dir: str = setting("", "Where TFDS keeps its files; empty for its default.")
    global_batch_size: int = setting(16, "Examples in one step, over all replicas.", minimum=1)
    stream: bool = setting(
        False, "Read the split in place, not from the cache. Of a training split, only a sample is checked first."
    )
    num_workers: int | None = setting(
        None,
        "Processes that make batches, for each rank; 0 is none. Null follows `train_data`, or the cores and devices.",
        minimum=0,
        maximum=256,
    )


# Where these are null, a run or a study that goes on keeps its own values.
HOLDOUT_KEYS = ("task.data.holdout_groups", "task.data.holdout_stratify")


@dataclasses.dataclass
class DatasetConfig(Config):
    """What the splits share."""

    path: str = setting("", "What `--data` sets: a folder, a data YAML or `demo`.")
    format: FormatConfig = section(FormatConfig)
    classes: list[str] | None = setting(None, "Class names in index order; null finds them in the data.")
    holdout_fraction: float = setting(
        0.1, "The share held out where there is no validation or test split.", minimum=0.001, maximum=0.9
    )
    holdout_seed: int = setting(0, "Picks that share. `task.seed` does not, so that runs compare.", minimum=0)
    group: str = setting(
        "",
        "What makes examples one group, such as a patient's: a column of the labels' table, or a regular expression on"
        " the path whose first capture names the group. Copies and frames are found without it.",
    )
    holdout_groups: bool | None = setting(
        None, "Hold out whole groups, by their content. Null does, unless the run that is resumed began without."
    )
    holdout_stratify: bool | None = setting(
        None, "Hold out that share of each class. Null does, unless the run that is resumed began without."
    )
    pixel_range: list[float] | None = setting(
        None, "The values that are black and white in 16-bit and float images; null finds them in the data."
    )
    image_bands: list[int] | None = setting(
        None, "The bands of a TIFF, from 1, that are red, green and blue, or one for grey; null goes by their names."
    )
    missing_labels: str | None = setting(
        None,
        "What an image with no label is: `background`, or one to `skip`. Null takes a few for background, and refuses"
        " many.",
        choices=("background", "skip"),
    )
    skip_bad_files: bool = setting(False, "Leave out and count bad files, instead of refusing the data.")
    demo_examples: int = setting(256, "Training examples in `--data=demo`.", minimum=2)
    cache_dir: str = setting("", "The cache; empty for `OFFICIAL_EXT_CACHE_DIR` or the user's cache folder.")
    cache_limit_gb: float = setting(50.0, "Past this size the least recently used entries go.", minimum=0)

    def _set(self, name: str, value: Any) -> None:
        if name == "format" and isinstance(value, str):
            value = FormatConfig.of(value)
        super()._set(name, value)


@dataclasses.dataclass
class ModelConfig(Config):
    """What every model has."""

    input_size: list[int] | None = setting(
        [224, 224], "Height and width that images are resized to; a third value, 3, may follow.", minimum=1
    )
    num_classes: int | None = setting(None, "Null takes the number from the data.", minimum=1)

    def check_keys(self) -> None:
        """Raises UserError if the model's keys do not fit together. It is called when a config is loaded."""

    def unused_keys(self) -> dict[str, str]:
        """The keys that have no effect at present, each with the end of the warning for a user who changes it."""
        return {}


@dataclasses.dataclass
class FeatureCacheConfig(Config):
    """Runs a frozen backbone once for each image, and trains on what it gave."""

    views: int = setting(
        0, "Augmented views of each image to store; 0 runs the backbone at every step.", minimum=0, maximum=64
    )


TEACHER, UNLABELLED_IMAGES = "task.distillation.teacher", "task.distillation.unlabelled"


@dataclasses.dataclass
class DistillationConfig(Config):
    """Knowledge distillation: learning from a trained run, beside the labels."""

    teacher: str = setting("", "What `--teacher` sets: a run of the same task and classes.")
    unlabelled: str = setting("", "What `--unlabelled` sets: a folder of images or videos for the teacher to label.")
    frames_per_second: float = setting(1.0, "The frames that are taken from each second of those videos.", minimum=1e-3)
    feature_weight: float = setting(2.0, "The factor of the cosine distance to the teacher's features.", minimum=0)
    output_weight: float = setting(1.0, "The factor of the divergence from its classes' probabilities.", minimum=0)
    temperature: float = setting(2.0, "Both models' logits are divided by this in that divergence.", minimum=0.1)
    length: float = setting(
        4.0, "With a backbone that learns, the chosen number of steps is multiplied by this.", minimum=0.01
    )


@dataclasses.dataclass
class TaskConfig(garden.TaskConfig):
    """The model, its data and its loss."""

    model: ModelConfig = section(ModelConfig)
    train_data: DataConfig = section(lambda: DataConfig(is_training=True))
    validation_data: DataConfig = section(lambda: DataConfig(is_training=False))
    data: DatasetConfig = section(DatasetConfig)
    seed: int = setting(0, "Fixes the weights' start, the order and all randomness.", minimum=0, maximum=2**31 - 1)
    init_checkpoint: str = setting("", "A run directory or checkpoint to take the first weights from.")
    init_checkpoint_modules: str | list[str] = setting("all", "`all`, or modules such as `backbone`, `decoder`.")
    freeze_backbone: bool = setting(False, "Leave the backbone's weights and statistics as they start.")
    tile_size: int | None = setting(
        None,
        "What `--tile_size` sets: the side of the tiles to work on, at full resolution. Null takes images whole.",
        minimum=tiler.LEAST_SIZE,
        maximum=tiler.MOST_SIZE,
    )
    tile_overlap: float = setting(
        tiler.DEFAULT_OVERLAP,
        "The least share of a side that neighbouring tiles have in common, in validation and prediction.",
        minimum=tiler.LEAST_OVERLAP,
        maximum=tiler.MOST_OVERLAP,
    )
    feature_cache: FeatureCacheConfig = section(FeatureCacheConfig)
    distillation: DistillationConfig = section(DistillationConfig)
    auto: AutoConfig = section(AutoConfig)
    backbone_learning_rate_scale: float = setting(1.0, "The backbone's share of the learning rate.", minimum=0)
    weight_decay: float = setting(0.0, "L2 decay of kernels, not of biases and norms.", minimum=0)
    gradient_clip_norm: float | None = setting(
        None, "Limits the gradients' global norm; 0 is off; null leaves it to the optimizer (1 for AdamW).", minimum=0
    )
    bias_warmup_learning_rate: float = setting(
        0.0, "Biases start at this rate and fall to the schedule's during its warm-up; 0 is off.", minimum=0
    )


@dataclasses.dataclass
class EarlyStoppingConfig(Config):
    """Ends a run whose best score has stopped improving."""

    patience: int = setting(0, "Validations without improvement that end the run; 0 is off.", minimum=0)
    min_delta: float = setting(0.0, "The least change that counts as an improvement.", minimum=0)


@dataclasses.dataclass
class TrainerConfig(garden.TrainerConfig):
    """The length of a run, its optimizer, and what happens at intervals."""

    train_steps: int | None = setting(None, "The length in updates. Setting it clears `epochs`.", minimum=1)
    epochs: float | None = setting(None, "The length in passes. Setting it clears `train_steps`.", minimum=1e-6)
    warmup_fraction: float = setting(
        0.05, "The share of the run spent warming up, where `warmup_steps` is null.", minimum=0, maximum=1
    )
    validation_interval: int | None = setting(
        None,
        "Steps between validations; null is a fifth of the run, at most 5,000; 0 only the end.",
        minimum=0,
    )
    checkpoint_interval: int | None = setting(
        None,
        "Steps between checkpoints; null is a fifth of the run, at most 1,000; 0 only the end.",
        minimum=0,
    )
    summary_interval: int | None = setting(
        None, "Steps between training metrics; null is a fortieth of the run, at most 100.", minimum=1
    )
    steps_per_loop: int | None = setting(
        None, "The most steps between two looks at signals and the loss; null is 10 or fewer.", minimum=1
    )
    validation_steps: int = setting(-1, "Only for a task with its own input pipeline: -1 reads it all.", minimum=-1)
    max_to_keep: int = setting(3, "Checkpoints kept, beside the best.", minimum=1)
    gradient_accumulation_steps: int = setting(
        1, "Splits each batch into this many parts, to save memory. The update is the same.", minimum=1
    )
    scale_learning_rate: bool = setting(False, "Multiply the learning rate by the number of replicas.")
    best_checkpoint_eval_metric: str = setting("", "The score that picks `best/`; empty for the task's own.")
    best_checkpoint_metric_comp: str = setting(
        "",
        "Which is better; empty takes what the task declares or the score's name implies.",
        choices=("", "higher", "lower"),
    )
    early_stopping: EarlyStoppingConfig = section(EarlyStoppingConfig)
    continuous_eval_timeout: int = setting(3600, "Seconds that `continuous_eval` waits for a checkpoint.", minimum=0)
    profile_steps: list[int] | None = setting(
        None, "First and last step of a TensorBoard profile to capture.", minimum=1, length=2
    )
    train_tf_while_loop: bool = setting(True, "Run the inner loop inside the graph.")
    train_tf_function: bool = setting(True, "Compile the training step; turn it off to debug.")
    eval_tf_function: bool = setting(True, "Compile the validation step; turn it off to debug.")
    # Model Garden's default asks a cloud metadata host about preemption.
    preemption_on_demand_checkpoint: bool = False


@dataclasses.dataclass
class RuntimeConfig(garden.RuntimeConfig):
    """The hardware, and how work is spread over it."""

    distribution_strategy: str = setting("mirrored", "What `--strategy` sets.", choices=STRATEGIES)
    workers: int | None = setting(None, "What `--workers` sets: replicas to start on this machine.", minimum=1)
    parameter_servers: int = setting(1, "Servers that `--workers` starts under `parameter_server`.", minimum=1)
    stall_timeout_s: float = setting(
        600.0, "Seconds without progress, or without word from a rank, that end a job of several processes.", minimum=1
    )
    max_restarts: int = setting(
        0, "Times that a job of `--workers` starts again from its checkpoint after it loses a rank.", minimum=0
    )
    min_workers: int | None = setting(
        None, "The fewest ranks that a restarted job may go on with; null keeps their number.", minimum=1
    )
    gradient_compression: str | None = setting(
        None, "Under Horovod, send gradients in this type; null sends them as they are.", choices=("float16",)
    )
    num_gpus: int | None = setting(None, "Null uses every GPU found; 0 the CPU.", minimum=0)
    sync_batch_norm: bool = setting(True, "Take batch-norm statistics over all replicas.")
    mixed_precision_dtype: str | None = setting(
        None,
        "Train in this type; scoring and exports stay float32. `auto` picks by the hardware, and the run keeps that.",
        choices=("float32", "float16", "bfloat16", "auto"),
    )
    loss_scale: str | float | None = setting(None, "For float16: `dynamic` (also null) or a fixed number.")
    enable_xla: bool = setting(False, "Compile with XLA on GPUs. A CPU ignores it, being slower with it.")
    deterministic: bool = setting(False, "Use only repeatable GPU kernels, so that a resume is bit for bit.")
    run_eagerly: bool = setting(False, "Run every step eagerly, to debug.")


@dataclasses.dataclass
class TrackingConfig(Config):
    """Where a run is recorded, beside its directory."""

    mlflow: str = setting("", "An MLflow tracking URI; empty takes `MLFLOW_TRACKING_URI`, if set.")
    mlflow_experiment: str = setting("", "Empty takes `MLFLOW_EXPERIMENT_NAME`, or else the experiment's name.")
    mlflow_wait: float = setting(20.0, "Seconds that the end of a run waits for a slow MLflow server.", minimum=0)
    report: bool = setting(True, "Write `report.html` when the run ends.")
    sample_predictions: int = setting(
        4, "Validation examples drawn for TensorBoard at each validation.", minimum=0, maximum=64
    )


@dataclasses.dataclass
class ExperimentConfig(garden.ExperimentConfig):
    """All that a run depends on."""

    task: garden.TaskConfig = section(TaskConfig)
    trainer: TrainerConfig = section(TrainerConfig)
    runtime: RuntimeConfig = section(RuntimeConfig)
    tracking: TrackingConfig = section(TrackingConfig)
    experiment: str = setting("", "The registered experiment that gives the defaults.")
    gin: list[str] = setting([], "Gin bindings: the text of each `--gin_file` and `--gin_params`.")
