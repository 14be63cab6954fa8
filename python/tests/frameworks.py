"""Trains briefly in each framework on one backend, as a user's script would. Rank 0 saves the final weights.

torchrun --standalone --nproc-per-node 2 frameworks.py BACKEND FOLDER NAME...
"""

import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

Weights = dict[str, Tensor]


def network() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 4))


def samples(seed: int, count: int = 32) -> Tensor:
    return torch.rand(count, 8, generator=torch.Generator().manual_seed(seed))


def train(model: nn.Module, after_step: Callable[[int], None] = lambda step: None) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4):
        optimizer.zero_grad()
        (model(samples(10 * dist.get_rank() + step)) - 1).square().mean().backward()
        optimizer.step()
        after_step(step)


def lightning(backend: str, folder: Path) -> Weights:
    import lightning
    from lightning.pytorch.strategies import DDPStrategy

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.network = network()

        def training_step(self, batch: Tensor) -> Tensor:
            loss = (self.network(batch) - 1).square().mean()
            self.log("loss", loss, sync_dist=True, on_epoch=True, batch_size=len(batch))
            return loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters(), lr=0.1)

    module = Module()
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=DDPStrategy(process_group_backend=backend),
        max_epochs=2,
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(module, DataLoader(samples(0), batch_size=4))
    return {**module.state_dict(), "logged loss": trainer.callback_metrics["loss_epoch"]}


def hugging_face(backend: str, folder: Path) -> Weights:
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    torch.manual_seed(0)
    config = GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    model, texts = GPT2LMHeadModel(config), [{"input_ids": ids, "labels": ids} for ids in torch.randint(50, (32, 8))]
    arguments = TrainingArguments(
        str(folder), use_cpu=True, max_steps=4, per_device_train_batch_size=4, optim="sgd", learning_rate=0.1,
        logging_steps=2, report_to=[],
    )  # fmt: skip
    trainer = Trainer(model, arguments, train_dataset=texts, eval_dataset=texts)
    trainer.train()
    assert isinstance(trainer.model_wrapped, DistributedDataParallel)
    return {**model.state_dict(), "evaluation": torch.tensor(trainer.evaluate()["eval_loss"])}


def compiled(backend: str, folder: Path) -> Weights:
    """Also writes a checkpoint in the background, and returns what that holds."""
    model = nn.Sequential(network(), nn.BatchNorm1d(4))  # its buffers are broadcast in each forward pass
    saving, saves = dist.new_group(backend=backend), []

    def save(step: int) -> None:
        if step == 2:
            saves.append(dcp.async_save(model.state_dict(), checkpoint_id=folder, process_group=saving))

    train(torch.compile(DistributedDataParallel(model)), save)
    saves[0].result()
    saved = {name: torch.zeros_like(tensor) for name, tensor in model.state_dict().items()}
    dcp.load(saved, checkpoint_id=folder)
    return {**model.state_dict(), **{f"saved {name}": tensor for name, tensor in saved.items()}}


def fsdp2(backend: str, folder: Path) -> Weights:
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    assert {dist.get_backend(group) for group in mesh.get_all_groups()} == {backend}
    model = network()
    first = {name: 2 * tensor for name, tensor in model.state_dict().items() if dist.get_rank() == 0}
    for module in model[0], model[2], model:
        fully_shard(module, mesh=mesh)
    set_model_state_dict(model, first, options=StateDictOptions(full_state_dict=True, broadcast_from_rank0=True))
    train(model)
    dcp.async_save(model.state_dict(), checkpoint_id=folder).result()
    train(model)
    dcp.load(model.state_dict(), checkpoint_id=folder)
    return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))


def pipelining(backend: str, folder: Path) -> Weights:
    rank, model = dist.get_rank(), network()
    stage = PipelineStage(model[:2] if rank == 0 else model[2:], rank, 2, torch.device("cpu"))
    schedule, optimizer = Schedule1F1B(stage, 4, nn.functional.mse_loss), torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4):
        optimizer.zero_grad()
        schedule.step(samples(step)) if rank == 0 else schedule.step(target=torch.ones(32, 4))
        optimizer.step()
    for parameter in model[2].parameters():
        dist.broadcast(parameter.detach(), 1)
    return model.state_dict()


def tensor_parallel(backend: str, folder: Path) -> Weights:
    """Its outputs are AsyncCollectiveTensors, which go straight into a collective."""
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model, outputs = parallelize_module(network(), init_device_mesh("cpu", (2,)), plan), {}
    with torch.no_grad():
        for name in "abcd":
            dist.all_gather(both := [torch.zeros(32, 4), torch.zeros(32, 4)], model(samples(ord(name))))
            outputs[name] = torch.cat(both)
    return outputs


def main(backend: str, folder: str, *names: str) -> None:
    for name in names:
        if name != "lightning" and not dist.is_initialized():  # Lightning makes the group itself
            dist.init_process_group(backend)
        weights = globals()[name](backend, Path(folder, f"{name}-{backend}"))
        assert dist.get_backend() == backend
        if dist.get_rank() == 0:
            torch.save(weights, Path(folder, f"{name}-{backend}.pt"))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
