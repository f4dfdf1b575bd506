"""A stand-in for a supplier's API: `python api.py [PORT]` serves /products?page=N on loopback."""

import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlsplit

PAGE_SIZE = 5
PRODUCTS = [{"sku": f"P{n:02}", "price": "1,250.00" if n == 8 else f"{n}.50"} for n in range(1, 13)]


class Products(BaseHTTPRequestHandler):
    def do_GET(self):
        page = int(parse_qs(urlsplit(self.path).query).get("page", ["1"])[0])
        end = page * PAGE_SIZE
        body = {
            "products": PRODUCTS[end - PAGE_SIZE : end],
            "next": page + 1 if end < len(PRODUCTS) else None,
        }
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


if __name__ == "__main__":
    port = int(sys.argv[1]) if len(sys.argv) > 1 else 8001
    with HTTPServer(("127.0.0.1", port), Products) as server:
        print(f"Serving on port {port}", flush=True)
        server.serve_forever()
