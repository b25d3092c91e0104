from gpu_sampling.job.job import get_context


def set_state(job, state):
    context = get_context(job)
    with context.store.transaction() as transaction:
        transaction.state = state
    context.refresh_state()
