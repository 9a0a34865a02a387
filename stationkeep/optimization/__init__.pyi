from .batch_norm import recalibrated_batch_norm as recalibrated_batch_norm
from .decay import DecayProfile as DecayProfile
from .decay import PowerDecay as PowerDecay
from .ema import ExponentialMovingAverage as ExponentialMovingAverage
from .shrinking import shrink as shrink
from .update import Update as Update
