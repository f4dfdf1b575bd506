"""A function that the workers and Flower both import."""

from pgdurable_celery import steps


def define(durable):
    @durable.function
    def counts_votes(wanted: int):
        votes = []
        # Blank votes count too.
        while len(votes) < wanted:
            event = steps.wait_for_signal("vote")
            steps.emit(f"got {event.data}. ")
            votes.append(event.data)
        return 1 / sum(votes)
