"""A few steps of `Trainer`, with decay, warm-up, clipping, accumulation and evaluation."""

import torch

from conformance.contracts.transformers.models import needing, tokens_of

STEPS, SAVED_AT = 4, 2


def trainer_of(subject, model, folder, trainer_options=None, **options):
    needing("accelerate")
    transformers = needing("transformers")
    settings = {
        "max_steps": STEPS,
        "learning_rate": 0.01,
        "warmup_steps": 1,
        "weight_decay": 0.1,
        "max_grad_norm": 0.5,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "save_steps": SAVED_AT,
        "eval_strategy": "steps",
        "eval_steps": STEPS,
        "use_cpu": subject.device.type == "cpu",
        "dataloader_pin_memory": False,
        "disable_tqdm": True,
        "report_to": "none",
    }
    data = [{"input_ids": row, "labels": row} for row in tokens_of(subject.seed, 32, 64)]
    arguments = transformers.TrainingArguments(folder, **settings | options)
    return transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data[:2], **trainer_options or {})


def results_of(trainer):
    """This rank's weights, and all of its optimizer's state."""
    found = dict(trainer.model.named_parameters())
    for index, entry in trainer.optimizer.state_dict()["state"].items():
        found |= {f"{name} {index}": value for name, value in entry.items()}
    with torch.no_grad():
        return {name: getattr(value, "to_local", value.detach)().cpu() for name, value in found.items()}
