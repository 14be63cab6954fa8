"""Registers the backend "hier" whenever PyTorch is imported.

It lies outside the package, which it loads only for a group.
"""


def _create(request: object, options: object) -> object:
    from hiercoll._create import create

    return create(request)


def register() -> None:
    import torch.distributed

    if "hier" not in torch.distributed.Backend.backend_list:
        devices = ["cpu", "cuda"] if torch.version.cuda else ["cpu"]
        torch.distributed.Backend.register_backend("hier", _create, extended_api=True, devices=devices)


def autoload() -> None:
    try:  # noqa: SIM105
        register()
    except Exception:
        pass
