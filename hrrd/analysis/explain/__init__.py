"""Says why a job was slow, stuck or dead. Each kind of finding is a file in `kinds`, and works on a job's facts."""
