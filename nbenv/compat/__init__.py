"""Stand-ins for names from ml-indie-tools and Lightning, so that moving to nbenv is one changed import."""

from nbenv._machine.report_records import DeviceType
from nbenv.compat._lightning import FLOAT16_EPSILON, FLOAT32_EPSILON, FLOAT64_EPSILON, AMPType, DistributedType
from nbenv.compat._mlenv import MLEnv

__all__ = ["FLOAT16_EPSILON", "FLOAT32_EPSILON", "FLOAT64_EPSILON", "AMPType", "DeviceType", "DistributedType", "MLEnv"]
