"""Checkpoints that survive a kill during the save, whether or not the Macs share a disk.

A save is written into a hidden folder on each disk (`staging`), files that every rank needs are copied
to the disks that lack them (`disks`), and only then do all disks move it into place (`transaction`).
`engine`, `accelerator` and `trainer` apply that to DeepSpeed's, Accelerate's and Trainer's layouts.
"""
