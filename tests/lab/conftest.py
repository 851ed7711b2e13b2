import os

# The guest's tests bind drivers and change sysctls, so they exist only inside the lab.
collect_ignore = [] if os.environ.get("HRRD_LAB_GUEST") else ["guest"]
