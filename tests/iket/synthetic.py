"""A SYNTHETIC run of IKET.

ptxas really compiles the cubins, with the four instructions that IKET leaves at an event site. The patch, the
images and the log are made here: the patched code has never run, and was never compared with run-iket's own.
"""

import re
import shutil
import struct
import subprocess
from pathlib import Path

from hrrd.iket import IketError
from hrrd.iket.listing import find_nvdisasm
from tests.support import require

HEADER = bytes(range(256)) * 2  # stands for what the driver puts before a kernel's code
NOP = struct.pack("<QQ", 0x7918, 0x000FC00000000000)
_SITE = """
    mov.u32 %event, %globaltimer_lo;
    or.b32 %event, %event, {id};
    st.volatile.shared.u32 [slots], %event;
    pmevent.mask {id};
"""
_FILLER = "st.volatile.global.u32 [%data+{offset}], %thread;\n"  # keeps a site out of the next one's 12 instructions
_KERNEL = """
.visible .entry {name}(.param .u64 data) {{
    .reg .b32 %event, %thread;
    .reg .b64 %data;
    ld.param.u64 %data, [data];
    mov.u32 %thread, %tid.x;
    {body}
    ret;
}}
"""


def global_store(register):
    """STG.E [RZ.U32+UR0], R<register>"""
    return struct.pack("<QQ", 0xFF007986 | register << 32, 0x000FE20008100900)


def advance(step=4):
    """UIADD3.64 UR0, UPT, UPT, UR0, <step>, URZ"""
    return struct.pack("<QQ", 0x7897 | step << 32, 0x000FE2000FFFE0FF)


def nvdisasm():
    try:
        return find_nvdisasm(None)
    except IketError as error:
        require(False, str(error))


def _ptxas():
    found = shutil.which("ptxas", path=Path(nvdisasm()).parent) or shutil.which("ptxas")
    require(found, "ptxas is not installed; run .ci/install-iket")
    return found


class Kernel:
    """`before` and `after` are its code. `sites` has the address of each STS, which its PMTRIG follows."""

    def __init__(self, name, offset, code, listing):
        self.name, self.offset, self.before, self.after = name, offset, bytearray(code), bytearray(code)
        self.text = {int(at, 16): text.strip() for at, text in re.findall(r"/\*(\w{4})\*/(.*);", listing)}
        self.sites = [at for at, text in self.text.items() if text.startswith("STS")]
        self.registers = {at: int(self.text[at].rpartition("R")[2]) for at in self.sites}
        for at in self.sites:
            assert self.text[at + 16].startswith("PMTRIG")
            self.patch(at, global_store(self.registers[at]))
            self.patch(at + 16, advance())

    def patch(self, at, instruction):
        self.after[at : at + 16] = instruction

    def rewrite(self, at, instruction):
        """Change what the compiler made, on both sides."""
        self.before[at : at + 16] = self.after[at : at + 16] = instruction

    def restore(self, at):
        self.patch(at, self.before[at : at + 16])

    def delay_placeholder(self, store, by):
        """Move a site's PMTRIG past so many of the instructions that follow it."""
        for code in (self.before, self.after):
            start, end = store + 16, store + 32 + 16 * by
            code[start:end] = code[start + 16 : end] + code[start : start + 16]

    def last_before(self, store, word):
        return max(at for at, text in self.text.items() if at < store and word in text)


class Module:
    def __init__(self, folder, arch, **site_counts):
        source = ".version 8.6\n.target sm_90\n.address_size 64\n.shared .align 4 .b8 slots[4];\n"
        for number, (name, sites) in enumerate(site_counts.items()):
            filler = "".join(_FILLER.format(offset=4096 * number + 4 * n) for n in range(14))
            body = filler + "".join(_SITE.format(id=site + 2) + filler for site in range(sites))
            source += _KERNEL.format(name=name, body=body)
        (folder / "kernels.ptx").write_text(source)
        subprocess.run([_ptxas(), f"-arch={arch}", "kernels.ptx", "-o", "kernels.cubin"], cwd=folder, check=True)
        self.compiled = (folder / "kernels.cubin").read_bytes()
        self.listing = subprocess.check_output([nvdisasm(), "-c", folder / "kernels.cubin"], text=True)
        sections = subprocess.run(["readelf", "-SW", folder / "kernels.cubin"], capture_output=True, text=True).stdout
        self.kernels = {}
        for name, offset, size in re.findall(r" \.text\.(\w+) +PROGBITS +\w+ (\w+) (\w+)", sections):
            code = self.compiled[int(offset, 16) :][: int(size, 16)]
            listing = self.listing.split(f"\n.text.{name}:\n")[1].split("//----")[0]
            self.kernels[name] = Kernel(name, int(offset, 16), code, listing)
        assert {name: len(kernel.sites) for name, kernel in self.kernels.items()} == site_counts

    def cubin(self, patched=None):
        data = bytearray(self.compiled)
        for kernel in self.kernels.values():
            data[kernel.offset : kernel.offset + len(kernel.before)] = (
                kernel.after if kernel.name == patched else kernel.before
            )
        return bytes(data)

    def write_run(self, folder, names=None, pid=4100):
        """Gives the folder with the images. Nothing may rely on the tracker's pid being the same."""
        images, tracker = folder / f"iket/pid_{pid}", folder / f"tracker/pid_{pid + 50}"
        images.mkdir(parents=True)
        tracker.mkdir(parents=True)
        (folder / "SYNTHETIC").write_text(__doc__)
        (tracker / "module_1.cubin").write_bytes(self.cubin())
        (tracker / "module_0.cubin").write_bytes(b"another module")
        with (images / "smodel.injection.log").open("w") as log:
            for name in names or self.kernels:
                (images / f"unpatched_{name}").write_bytes(HEADER + self.kernels[name].before)
                (images / name).write_bytes(HEADER + self.kernels[name].after)
                log.write(f"[trace] Patching SASS => name: {name}, size: 1, driver_patch_offset: {len(HEADER)}\n")
        return images
