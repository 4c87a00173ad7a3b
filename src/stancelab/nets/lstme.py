"""LSTME: the LSTM baseline with a target embedding."""

from stancelab.nets import lstm


class Net(lstm.Net):
    """An LSTM whose input is each word embedding concatenated with the target embedding."""

    appends_target = True
