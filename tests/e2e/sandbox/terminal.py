"""Plays a person at a terminal who runs an interactive program in a sandbox."""

import fcntl
import os
import pty
import select
import struct
import sys
import termios

INSIDE = """
import contextlib, fcntl, os, signal, termios
awaited = {signal.SIGWINCH, signal.SIGINT}  # A handler could run in the middle of a print.
signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
print("size", os.get_terminal_size().columns)
print("got", open("/dev/tty").readline().strip().upper())
print("waiting")
while signal.sigwait(awaited) == signal.SIGWINCH:
    print("resized", os.get_terminal_size().columns)
with contextlib.suppress(OSError):
    for key in b"injected\\n":
        fcntl.ioctl(0, termios.TIOCSTI, bytes([key]))
raise SystemExit(5)
"""
OUTSIDE = 'read go; "$@"; echo "exit $?"; read line; echo "next: $line."'

pid, terminal = pty.fork()
if pid == 0:
    run = [sys.argv[1], "run", "--agent", "coder", "--", "/usr/bin/python3", "-c", INSIDE]
    os.execv("/bin/sh", ["sh", "-c", OUTSIDE, "sh", *run])
shown = b""


def expect(text):
    global shown
    while text not in shown:
        assert select.select([terminal], [], [], 90)[0], (text, shown)
        shown += os.read(terminal, 4096)


def resize(columns):
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("HHHH", 30, columns, 0, 0))


settings = termios.tcgetattr(terminal)
resize(91)
os.write(terminal, b"\n")
expect(b"size 91")
os.write(terminal, b"typed\n")
expect(b"got TYPED")
expect(b"waiting")
resize(120)
expect(b"resized 120")
os.write(terminal, b"\x03")
expect(b"exit 5")
assert termios.tcgetattr(terminal) == settings
os.write(terminal, b"mine\n")
expect(b"next: mine.")
print("passed")
