"""The enums and constants of Lightning 1.1's utilities."""

from nbenv._machine.report_records import CaselessEnum

# Two to the minus the number of fraction bits, as numpy.finfo(...).eps has it.
FLOAT16_EPSILON = 2.0**-10
FLOAT32_EPSILON = 2.0**-23
FLOAT64_EPSILON = 2.0**-52


class AMPType(CaselessEnum):
    """A provider of mixed precision.

    >>> nbenv.compat.AMPType.NATIVE == "Native"
    True
    """

    APEX = "apex"
    NATIVE = "native"


class DistributedType(CaselessEnum):
    """A way of training on several devices.

    >>> nbenv.compat.DistributedType.from_str("DDP").value
    'ddp'
    """

    DP = "dp"
    DDP = "ddp"
    DDP2 = "ddp2"
    DDP_SPAWN = "ddp_spawn"
    HOROVOD = "horovod"
