"""A task as Wagtail declares them: with the backport, on Django 6 too."""

from django_tasks import TaskContext, TaskResult, task


@task(takes_context=True)
def describe(context):
    return [isinstance(context, TaskContext), isinstance(context.task_result, TaskResult)]
