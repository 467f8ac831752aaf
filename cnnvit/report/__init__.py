"""Findings in; sentences, tables and figures out."""
