"""Chromium through Playwright, for the tests and the benchmark of the report's page."""

import os
import shutil
from contextlib import contextmanager

NAMES = "chromium", "chromium-browser", "google-chrome"
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextmanager
def launch_chromium():
    from playwright.sync_api import sync_playwright  # the other tests are collected without it

    path = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, NAMES)), None)
    if path is None:
        raise RuntimeError("install Chromium, or name it or Chrome in the variable CHROMIUM")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=FLAGS) as browser:
        yield browser
