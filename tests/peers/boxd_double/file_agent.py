"""Does one file call inside a jail, so that paths and links mean what they do to a command.

Arguments: the operation, the path in hex, and two numbers, where -1 is unset.
A failure prints its errno name, or `size_mismatch`, on stderr.
"""

import errno
import os
import sys


def write(path: bytes, mode: int, size: int) -> None:
    if os.path.isdir(path):
        raise OSError(errno.EISDIR, "")
    folder = os.path.dirname(path)
    if not os.path.lexists(folder):
        os.makedirs(folder, exist_ok=True)
    draft = os.path.join(folder, b".boxd-%d" % os.getpid())
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        while data := sys.stdin.buffer.read(1 << 16):
            file.write(data)
        written = file.tell()
    if size not in (-1, written):
        os.unlink(draft)
        sys.exit("size_mismatch")
    os.chmod(draft, 0o644 if mode < 0 else mode)
    os.rename(draft, path)
    print(written)


def read(path: bytes, offset: int, length: int) -> None:
    if os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path):
        sys.exit("not_a_regular_file")
    with open(path, "rb") as file:
        file.seek(offset)
        sys.stdout.buffer.write(file.read(length))


def mkdir(path: bytes, mode: int, _: int) -> None:
    os.makedirs(path, 0o755 if mode < 0 else mode, exist_ok=True)


def remove(path: bytes, recursive: int, _: int) -> None:
    if os.path.islink(path) or not os.path.isdir(path):
        return os.unlink(path)
    for name in os.listdir(path) if recursive else []:
        remove(os.path.join(path, name), recursive, 0)
    os.rmdir(path)


if __name__ == "__main__":
    operation = {each.__name__: each for each in (write, read, mkdir, remove)}[sys.argv[1]]
    try:
        operation(os.path.abspath(bytes.fromhex(sys.argv[2])), int(sys.argv[3]), int(sys.argv[4]))
    except ValueError:
        sys.exit("invalid_path")
    except OSError as error:
        sys.exit(errno.errorcode[error.errno or errno.EIO])
