from django.db import transaction
from django.http import JsonResponse
from django.shortcuts import get_object_or_404
from django.urls import path
from django.views.decorators.http import require_POST

from shop.celery import durable
from shop.checkout import checkout
from shop.models import Order


@require_POST
@transaction.atomic
def place(request):
    # The order and its run commit together, even while the broker is down.
    order = Order.objects.create(item=request.POST["item"], quantity=request.POST["quantity"])
    checkout.start({"order_id": order.id}, key=f"order-{order.id}")
    return show(request, order.id)


@require_POST
def review(request, order_id):
    order = get_object_or_404(Order, id=order_id)
    run = durable.get(key=f"order-{order.id}")
    return JsonResponse({"in_time": run.signal("review", {"approved": request.POST["approve"] == "yes"})})


def show(request, order_id):
    order = get_object_or_404(Order, id=order_id)
    return JsonResponse({"id": order.id, "state": order.state})


urlpatterns = [
    path("orders", place),
    path("orders/<int:order_id>", show),
    path("orders/<int:order_id>/review", review),
]
