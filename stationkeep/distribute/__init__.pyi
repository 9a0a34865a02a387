from .choose import get_distribution_strategy as get_distribution_strategy
from .choose import get_strategy_scope as get_strategy_scope
from .cluster import configure_cluster as configure_cluster
from .devices import gpu_devices as gpu_devices
from .devices import tpu_devices as tpu_devices
from .devices import use_cpu_devices as use_cpu_devices
