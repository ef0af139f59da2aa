"""The most elements that one storage on mps may hold.

torch refuses a view of a storage that has more than this from the view's offset on ("MPSGraph does not
support tensor dims larger than INT_MAX"), however small the view is.
"""

# Read it as `element_limit.MAX_ELEMENTS` at the time of use, so that tests can lower it.
MAX_ELEMENTS = 2**31 - 1
