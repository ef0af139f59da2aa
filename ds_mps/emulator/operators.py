"""Which aten operators a Mac has kernels for, from the table that torch ships."""

from pathlib import Path

from ds_mps.emulator import build, library


def _derive(output: Path) -> None:
    import yaml

    table = library.package_folder("torchgen") / "packaged/ATen/native/native_functions.yaml"
    entries = yaml.load(table.read_text(), Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    by_name = {entry["func"].partition("(")[0]: entry for entry in entries}
    direct = {
        name
        for name, entry in by_name.items()
        if any(key.strip() == "MPS" for keys in entry.get("dispatch", ()) for key in keys.split(","))
    }
    delegating = {name for name, entry in by_name.items() if entry.get("structured_delegate") in direct}
    output.write_text("\n".join(sorted(direct | delegating)))


def with_mps_kernels() -> list[str]:
    return build.cached(f"operators-{library.torch_version()}.txt", _derive).read_text().split()
