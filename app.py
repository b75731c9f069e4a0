"""The app, for `streamlit run app.py [-- MODEL --data D --plan P]`. `hetq ui` serves the same."""

import sys

import streamlit as st

from hetq.ui.server.application import app_parts, parse_sources
from hetq.ui.server.workbench import configure, navigate

configure()
app = st.App(navigate, **app_parts(parse_sources(sys.argv[1:])))
