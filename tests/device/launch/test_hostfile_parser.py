import codecs

from hypothesis import given, settings
from hypothesis import strategies as st

from ds_mps.launch.hosts import Host, parse_hostfile

CLEAN = "studio.local slots=2\nme@169.254.7.21 slots=1\n"
HOSTS = [Host("studio.local", 2), Host("me@169.254.7.21", 1)]
SAVED_AS = {
    "clean": CLEAN.encode(),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "bom": codecs.BOM_UTF8 + CLEAN.encode(),
    "bom before a comment": codecs.BOM_UTF8 + b"# Macs\n" + CLEAN.encode(),
    "utf-16": CLEAN.encode("utf-16"),
    "latin-1 comment": ("# Büro\n" + CLEAN).encode("latin-1"),
    "comments": CLEAN.replace("\n", " # desk\n  # old slots=4\n").encode(),
    "blank lines": ("\n \n" + CLEAN.replace("\n", "\n\n")).encode(),
    "tabs": ("\t" + CLEAN.replace(" ", "\t\t")).encode(),
    "no-break spaces": CLEAN.replace(" ", "\xa0").encode(),
    "no last newline": CLEAN.strip().encode(),
    "bare name": CLEAN.replace(" slots=1", "").encode(),
    "host with no slots": (CLEAN + "spare slots=0\n").encode(),
}


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(
    st.dictionaries(
        st.from_regex(r"[a-z0-9][a-z0-9._-]{0,9}", fullmatch=True), st.integers(1, 99), min_size=1
    ),
    st.sampled_from([" ", "\t", "   "]),
    st.sampled_from(["\n", "\r\n", " # note\n", "\n\n# note\n", " max_slots=99\n"]),
)
def test_agrees_with_deepspeeds_parser(slots, gap, ending):
    from deepspeed.launcher.runner import _parse_hostfile

    text = "".join(f"{name}{gap}slots={count}{ending}" for name, count in slots.items())
    ours = [(host.name, host.slots) for host in parse_hostfile(text)]
    assert ours == list(_parse_hostfile(text.splitlines()).items())
