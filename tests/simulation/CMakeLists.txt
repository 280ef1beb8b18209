# The store, its clients and its peers in a world that a seed decides.
