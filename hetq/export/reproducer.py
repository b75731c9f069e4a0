def reproducer(*a):
    raise NotImplementedError
