"""Puts each library's saves and loads through `ds_mps.checkpoint`."""
