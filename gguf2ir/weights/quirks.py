"""What the devices get wrong, or take too long over, unless a model is spelled another way.

To add a quirk, give it a member here, and ask `context.has` or `holds_for` where the spelling is chosen.
tests/devices/quirks.py has their cases, in which the symptom shows once the quirk is switched off.
"""

from enum import Enum, unique

_GPU, _NPU = ("GPU",), ("NPU",)
_F16 = ("GPU", "NPU")
_ALL = ("CPU", "GPU", "NPU")  # where the other spelling costs nothing
_PIPELINE = True  # It concerns only models that generate text.


@unique
class Quirk(Enum):
    """The devices whose exports work around it, and its symptom."""

    GPU_MISREADS_BROADCAST_CACHE = _GPU, "Unfused attention is wrong after a reset, if the request's shape repeats"
    GPU_FORGETS_ONE_ROW_PRODUCT = _GPU, "A product with a constant of one row is right only in the first request"
    GPU_MISCOMPUTES_HIGH_RANKS = _ALL, "One token's product with a matrix is wrong, unless the ranks are 3 and 2"
    GPU_FUSES_ANY_NORM_WEIGHT = _ALL, "A constant is fused into an RMS norm, and then read as one row"
    GPU_LOOP_KEEPS_OLD_STATE = _ALL, "While shapes repeat, an unfused Loop starts from its state before the reset"
    GPU_NEEDS_ONE_EXPERT_LAYOUT = _GPU, "With a matrix engine, experts whose matrices differ in layout fail to load"
    GPU_PAGES_NO_IMAGES = _GPU, "PagedAttention gives NaN for two-way attention within an image of 280 tokens"
    GPU_PAGES_KEYS_BY_16 = _GPU, "PagedAttention fails on keys whose size is no multiple of 16"
    GPU_SUMS_WIDE_KEYS_IN_F16 = _GPU, "Unfused attention sums over 512 features in f16, and logits are off by 2e-3"
    GPU_SUMS_PRODUCTS_IN_F16 = _GPU, "Where a softmax weighs the layers' outputs, logits are off by over 1e-3"
    GPU_FAILS_ON_SIZE_FROM_STATE = _GPU, "A stateful model fails to load if a size is computed from a state's values"
    GPU_FAILS_ON_STATEFUL_SINKS = _GPU, "With a matrix engine, stateful attention with sinks fails to load"

    CPU_KEEPS_LONE_CACHE = _ALL, "A reset does not empty an unfused cache whose first value is its own alone"
    CPU_MLP_NEEDS_TWO_CORES = ("CPU", "GPU"), "With AMX and one core, a fused MLP of floats kills the process"

    NO_FLOAT_ZERO_POINTS = _F16, "The GPU plugin fails on some f16 zero points, and the NPU has no pattern for them"
    NO_GROUPED_PRODUCT = _F16, "A grouped product fails to load, except on a GPU with a matrix engine"
    ONE_KIND_OF_CLAMPED_SWISH = _F16, "The fused experts know gpt-oss's limits, and read only one of any others"

    NPU_UNPACKS_INT4_BY_64 = _NPU, "With an older driver, int4 in groups that are no multiple of 64 fails to load"
    NPU_UNPACKS_FEW_STACKS = _NPU, "With an older driver, a stack of int4 loads only with one scale a row"
    NPU_UNPACKS_NO_CHOSEN_EXPERTS = _NPU, "With an older driver, chosen experts fail to load if scaled in 16 bits"
    NPU_REWRITES_EACH_READER = _NPU, "A matrix with two readers is rewritten twice, and fails to load"
    NPU_MISTAKES_ATTENTION = _ALL, "For a prompt in chunks, the ops beside a lone attention are run as attention"
    NPU_CONFUSES_SHARED_CACHES = _ALL, "Like layers fail to load if only some of them pass their cache on"
    NPU_CONFUSES_BORROWERS = _NPU, "For a prompt in chunks, layers that borrow a cache fail to load", _PIPELINE
    NPU_HOSTS_ONE_TABLE = _NPU, "Two tables of 2,048 columns or more fail to load in one part", _PIPELINE
    NPU_IGNORES_CONNECTIONS = _NPU, "Like blocks fail to load if their inputs or outputs differ", _PIPELINE
    NPU_MERGES_EQUAL_TRANSPOSES = _NPU, "If keys are the values, the rewrite of the values hits both", _PIPELINE
    NPU_CUTS_SHALLOW_MODELS = _NPU, "A shallow model is cut at arbitrary places, and fails to load", _PIPELINE
    NPU_CUTS_WIDE_HEAD_NORM = _NPU, "A part that ends inside the norm of a wide head does not compile", _PIPELINE
    NPU_PADS_LAST_CHUNK = _NPU, "Padding comes between a convolution's state and a prompt's last chunk", _PIPELINE
    NPU_PADS_WITH_ZEROS = _NPU, "A norm with no epsilon makes NaN of the embeddings of padding", _PIPELINE
    NPU_MOVES_MASK_ADDITION = _NPU, "A mask that is made after the scores does not compile", _PIPELINE
    NPU_TAKES_ROW_FOR_PADDING = _NPU, "A slice of one row that is joined to others does not compile", _PIPELINE
    NPU_DELTA_NET_FITS_FEW_TOKENS = _NPU, "The delta net's kernel does not compile for a whole prompt", _PIPELINE
    NPU_COMPARES_SLOWLY = _NPU, "A mask of comparisons takes as long as six layers", _PIPELINE
    NPU_SCALES_QUERIES_APART = _NPU, "Attention's scale takes an op in each layer", _PIPELINE
    NPU_JOINS_UNLIKE_LAYERS = _NPU, "A wide hybrid model takes several times as long to compile", _PIPELINE
    NPU_UNROLLS_LOOPS = _NPU, "A state space model takes minutes to compile", _PIPELINE
    NPU_UNROLLS_STACKS = _NPU, "A product with a constant stack takes minutes to compile", _PIPELINE
    NPU_UNROLLS_TILES = _NPU, "A Tile with several rows for a token takes minutes to compile", _PIPELINE
    NPU_KNOWS_FEW_ROUTERS = _NPU, "Behind any other router, every expert runs for every token", _PIPELINE
    NPU_SEARCHES_EXPERT_AXES = _NPU, "Experts with the tokens on the third axis take minutes to compile", _PIPELINE

    def __init__(self, devices: tuple[str, ...], symptom: str, only_in_pipeline: bool = False) -> None:
        self.devices, self.symptom, self.only_in_pipeline = devices, symptom, only_in_pipeline

    def holds_for(self, device: str, *, generates: bool = True) -> bool:
        return device in self.devices and (generates or not self.only_in_pipeline)
