"""Runs a command as another user, on a kernel that allows less, among mounts of its own.

Usage, as root: python systems.py USER KERNEL FOLDER COMMAND...
The mounts are made in FOLDER, in a namespace of their own, as `lay_out` has prepared them.
"""

import ctypes
import errno
import os
import platform
import struct
import sys
from pathlib import Path

from shardcheck.protection.system import call

USER, GROUP, LAB = 54321, 54321, 54322
USERS = ("root", "container's root", "user")
KERNELS = ("namespaces", "no namespaces", "5.4", "5.4 with namespaces", "runtime", "no seccomp")
LAYOUTS = {
    "plain": "plain, with a comma",
    "under root's": "cluster/users/me",
    "secondary group": "lab/project",
    "no lower layer": "stacked/project",
    "with a volume": "hosts a volume",
    "below 711": "home/me",
}
VOLUMES = ("hosts a volume/volume", "home/volume")
_BIND = 4096 | 16384
_NUMBERS = {"x86_64": (272, 16, 317), "aarch64": (97, 29, 277)}


def lay_out(top, user, fill):
    """`fill` makes the files of one project. Returns the folders in which all real ones lie."""
    (top / "scratch").mkdir(mode=0o777)
    (top / "scratch").chmod(0o1777)
    projects = [top / path.replace("stacked/", "layers/upper/") for path in LAYOUTS.values()]
    projects += [top / "volumes" / str(number) for number in range(len(VOLUMES))]
    for project in projects:
        project.mkdir(parents=True)
        fill(project)
    for volume in VOLUMES:
        (top / volume).mkdir()
    for project in projects if user != "root" else ():
        group = LAB if project.parent.name == "lab" else GROUP
        for path in (project, *project.rglob("*")):
            os.lchown(path, USER, group)
            if group == LAB and path.is_dir() and not path.is_symlink():
                path.chmod(0o2775)
    (top / "home").chmod(0o711)
    (top / "netns").touch()
    for name in ("stacked", *(f"layers/{n}" for n in ("empty", "first", "up", "work", "work2"))):
        (top / name).mkdir()
    return projects


def mount(top):
    call("unshare", 0x20000)
    call("mount", None, "/", None, 16384 | 1 << 18, None)
    for number, volume in enumerate(VOLUMES):
        call("mount", str(top / "volumes" / str(number)), str(top / volume), None, _BIND, None)
    # `ip netns` and container runtimes keep such a file. It looks small, and cannot be read.
    call("mount", "/proc/self/ns/net", str(top / "netns"), None, _BIND, None)
    # An overlay on an overlay is as deep as the kernel goes, so it cannot be a lower layer.
    os.chdir(top / "layers")
    call("mount", "overlay", "first", "overlay", 0, "lowerdir=empty,upperdir=up,workdir=work")
    call(
        "mount",
        "overlay",
        "../stacked",
        "overlay",
        0,
        "lowerdir=first,upperdir=upper,workdir=work2",
    )
    if size := os.environ.get("ROOM_IN_TMPDIR"):
        call("mount", "tmpfs", str(top / "scratch"), "tmpfs", 0, f"size={size}")


def open_the_way_to(paths):
    """Python or the tests may lie below a folder that only root can enter."""
    closed = {up for path in paths for up in path.parents if not up.stat().st_mode & 1}
    for folder in sorted(closed):
        inner = {
            folder / path.relative_to(folder).parts[0] for path in paths if folder in path.parents
        }
        opened = {path: os.open(path, os.O_PATH) for path in inner}
        call("mount", "tmpfs", str(folder), "tmpfs", 0, "mode=755")
        for path, descriptor in opened.items():
            path.mkdir()
            call("mount", f"/proc/self/fd/{descriptor}", str(path), None, _BIND, None)


def restrict(kernel):
    unshare, ioctl, seccomp = _NUMBERS[platform.machine()]

    def fails(number, error):
        return [(0x15, 0, 1, number), (6, 0, 0, 0x50000 | error)]

    program = [(0x20, 0, 0, 0)]
    if kernel in ("no namespaces", "5.4", "runtime", "nothing"):
        program += fails(unshare, errno.EPERM)
    if kernel in ("no seccomp", "nothing"):
        program += fails(seccomp, errno.EINVAL)
    if kernel.startswith("5.4"):  # Its listener cannot let a call go on.
        program += [(0x15, 0, 3, ioctl), (0x20, 0, 0, 24), *fails(0xC0182101, errno.EINVAL)]
    program.append((6, 0, 0, 0x7FFF0000))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    listener = call("syscall", seccomp, 1, 8 if kernel == "runtime" else 0, header)
    if kernel == "runtime":  # A process can have only one.
        os.set_inheritable(listener, True)


def become(user):
    if user == "container's root":
        for capability in (19, 21):  # To trace others, and to mount.
            call("prctl", 24, capability, 0, 0, 0)
    elif user == "user":
        os.setgroups([LAB])
        os.setgid(GROUP)
        os.setuid(USER)


if __name__ == "__main__":
    user, kernel, top, *command = sys.argv[1:]
    folder = os.getcwd() if "IN" not in os.environ else os.environ["IN"]
    mount(top := Path(top))
    if user == "user":
        needed = [top, Path(sys.base_prefix), Path(sys.prefix), Path(__file__).parent]
        open_the_way_to([path.resolve() for path in needed])
    restrict(kernel)
    become(user)
    os.chdir(folder)
    os.environ |= {"TMPDIR": str(top / "scratch"), "HOME": str(top / "cluster/users/me")}
    os.execv(command[0], command)
