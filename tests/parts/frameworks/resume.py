"""Trains a small model, going on from a checkpoint as each framework's docs say.

Usage: resume.py trainer|lightning FOLDER. It is slow for as long as /srv/slow exists.
"""

import hashlib
import os
import sys
import time

import torch

STEPS = 1000
torch.manual_seed(0)
ROWS = torch.randn(40, 8)
framework, folder = sys.argv[1:]
first_steps = []


def new_network():
    return torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Linear(64, 8))


def begin_step(step):
    first_steps.append(step)
    if os.path.exists("/srv/slow"):
        time.sleep(0.2)


def with_trainer():
    from transformers import Trainer, TrainerCallback, TrainingArguments
    from transformers.trainer_utils import get_last_checkpoint

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = new_network()

        def forward(self, row):
            # The dropout makes the result depend on each rank's own saved random state.
            noisy = torch.nn.functional.dropout(row, 0.2)
            return {"loss": (self.network(noisy) - row).pow(2).mean()}

    class Pace(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            begin_step(state.global_step)

    arguments = TrainingArguments(
        output_dir=folder,
        max_steps=STEPS,
        per_device_train_batch_size=2,
        save_steps=10,
        save_total_limit=2,
        logging_strategy="no",
        disable_tqdm=True,
        report_to="none",
        use_cpu=True,
    )
    trainer = Trainer(
        Model(), arguments, train_dataset=[{"row": row} for row in ROWS], callbacks=[Pace()]
    )
    trainer.train(
        resume_from_checkpoint=get_last_checkpoint(folder) if os.path.isdir(folder) else None
    )
    return trainer.model


def with_lightning():
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = new_network()

        def training_step(self, row, _):
            begin_step(self.global_step)
            self.log("epoch_number", float(self.current_epoch))
            return (self.network(row) - row).pow(2).mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    # The first epoch stays the best only if a retry finds its checkpoints at the same path.
    best = ModelCheckpoint(folder, "best-{epoch}", monitor="epoch_number")
    latest = ModelCheckpoint(folder, "last", enable_version_counter=False)
    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy="ddp",
        num_nodes=2,
        max_epochs=STEPS // 10,
        callbacks=[best, latest],
        enable_progress_bar=False,
    )
    last, model = os.path.join(folder, "last.ckpt"), Model()
    trainer.fit(
        model,
        torch.utils.data.DataLoader(ROWS, 2),
        ckpt_path=last if os.path.exists(last) else None,
    )
    assert best.best_model_path.endswith("best-epoch=0.ckpt"), best.best_model_path
    return model


trained = {"trainer": with_trainer, "lightning": with_lightning}[framework]()
weights = b"".join(parameter.detach().numpy().tobytes() for parameter in trained.parameters())
print(f"FROM {first_steps[0]}\nRESULT {hashlib.sha256(weights).hexdigest()}")
