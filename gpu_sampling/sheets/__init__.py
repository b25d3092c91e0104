"""Labelling sheets: exporting queried rows to a spreadsheet, and importing its labels."""
