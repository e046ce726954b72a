"""The objectives by their names in `gpt.objective`."""

from deepspeed_trainer.workloads.gpt.objectives import base, distill, dpo, kto, orpo, reward, sft

OBJECTIVES: dict[str, type[base.Objective]] = {
    "sft": sft.Sft,
    "dpo": dpo.Dpo,
    "kto": kto.Kto,
    "orpo": orpo.Orpo,
    "reward": reward.Reward,
    "distill": distill.Distill,
}
