"""Prints the status and body of one request, made with Python's own client."""

import re
import sys
import urllib.error
import urllib.request

method, url = sys.argv[1:]
try:
    with urllib.request.urlopen(urllib.request.Request(url, method=method)) as response:
        print(response.status, response.read().decode())
except urllib.error.HTTPError as error:
    print(error.code, error.read().decode())
except urllib.error.URLError as error:
    refused = re.match(r"Tunnel connection failed: (\d+)", str(error.reason))
    if not refused:
        raise
    print(refused[1])
