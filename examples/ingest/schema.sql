CREATE TABLE products (sku text PRIMARY KEY, cents bigint NOT NULL);
