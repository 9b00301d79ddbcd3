"""Writes a wheel and an npm tarball into the current folder, for the stand-in registries."""

import io
import tarfile
import zipfile

with zipfile.ZipFile("tiny-1.0-py3-none-any.whl", "w") as wheel:
    wheel.writestr("tiny.py", "ANSWER = 42\n")
    wheel.writestr(
        "tiny-1.0.dist-info/METADATA",
        "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n",
    )
    wheel.writestr(
        "tiny-1.0.dist-info/WHEEL",
        "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    )
    wheel.writestr("tiny-1.0.dist-info/RECORD", "")

with tarfile.open("tiny-1.0.0.tgz", "w:gz") as tarball:
    content = b'{"name": "@acme/tiny", "version": "1.0.0"}'
    entry = tarfile.TarInfo("package/package.json")
    entry.size = len(content)
    tarball.addfile(entry, io.BytesIO(content))
