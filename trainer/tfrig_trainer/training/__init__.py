"""Local SGD on a parameter server: the training loop and every decision in it. Nothing here imports TensorFlow.

A worker pulls the weights, takes a few local steps and stages the change that they made, which is its pseudo-gradient.
The trainer then commits it: the outer optimizer applies it to the weights on the ps tasks. These words recur:

    chunk     the examples for one worker's local steps between two exchanges
    round     one chunk for each worker
    attempt   one worker's try at a chunk, which is committed whole or not at all
    share     a chunk's weight in the average over its round
    done      the number of examples, over all epochs, whose changes are in the weights
    review    the validation and the Keras callbacks at the end of an epoch
"""
