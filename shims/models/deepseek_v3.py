"""DeepSeek-V3: DeepSeek-V2 with a router that scores by sigmoids, and a bias that sways its choice."""

from typing import Literal

from shims.models.config import Positive, Size
from shims.models.deepseek_v2 import Count, DeepseekV2Config


class DeepseekV3Config(DeepseekV2Config):
    first_k_dense_replace: Count = 3
    n_group: Size | None = 8
    topk_group: Size | None = 4
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    scoring_func: Literal["sigmoid"] = "sigmoid"
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 2.5
