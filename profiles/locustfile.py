"""The same traffic under plain Locust, web UI included.

    locust -f profiles/locustfile.py --host http://localhost:8000 --bench-profile spiky --bench-rate 20

Each user is an open-loop source at that rate. A locustfile of your own can subclass `ProfileUser` too.
"""

from harness.load.profile_user import ProfileUser


class BatchlensUser(ProfileUser):
    pass
