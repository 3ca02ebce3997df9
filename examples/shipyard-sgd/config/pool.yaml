pool_specification:
  id: default
  vm_count:
    dedicated: 3
