// Writes schemas.json: what zod, zod-to-json-schema and an MCP server generate for their common types.
//
//   npm install zod zod-to-json-schema @modelcontextprotocol/sdk && node generate.mjs > schemas.json

import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { InMemoryTransport } from "@modelcontextprotocol/sdk/inMemory.js";
import { McpServer } from "@modelcontextprotocol/sdk/server/mcp.js";
import { zodToJsonSchema } from "zod-to-json-schema";
import { z as zod3 } from "zod/v3";
import { z as zod4 } from "zod/v4";

function commonTypes(z) {
  const tree = z.lazy(() => z.object({ children: z.array(tree).max(1) }));
  const point = z.object({ x: z.number().int() });
  return {
    string: z.string().min(1).max(8).describe("A word."),
    integer: z.number().int(),
    number: z.number().positive().max(10),
    multiple: z.number().multipleOf(5),
    nullable: z.string().nullable(),
    nullish: z.boolean().nullish(),
    optional_item: z.array(z.boolean().optional()),
    default: z.boolean().default(true),
    enum: z.enum(["a", "b"]),
    literal: z.literal(1),
    union: z.union([z.boolean(), z.number()]),
    tagged_union: z.discriminatedUnion("kind", [z.object({ kind: z.literal("a") }), z.object({ kind: z.literal("b") })]),
    tuple: z.tuple([z.boolean(), z.number()]),
    record: z.record(z.string(), z.boolean()),
    record_by_enum: z.record(z.enum(["a", "b"]), z.boolean()),
    record_by_pattern: z.record(z.string().regex(/^[a-z]{2}$/), z.boolean()),
    record_by_length: z.record(z.string().min(1), z.boolean()),
    any: z.any(),
    tree,
    reused: z.object({ from: point, to: point }),
    regex: z.string().regex(/^[\w-]+\/\d{2}$/),
    prefix: z.string().startsWith("a."),
    email: z.string().email(),
    url: z.string().url(),
    uuid: z.string().uuid(),
    date: z.string().date(),
    datetime: z.string().datetime(),
    time: z.string().time(),
    base64: z.string().base64(),
    ipv4: z.ipv4 ? z.ipv4() : z.string().ip({ version: "v4" }),
    duration: z.string().duration(),
  };
}

const schemas = {};
for (const [name, type] of Object.entries(commonTypes(zod3))) {
  schemas[`zod3 ${name}`] = zodToJsonSchema(zod3.object({ value: type }));
}
const server = new McpServer({ name: "types", version: "1" });
for (const [name, type] of Object.entries(commonTypes(zod4))) {
  schemas[`zod4 ${name}`] = zod4.toJSONSchema(zod4.object({ value: type }));
  server.registerTool(name, { inputSchema: { value: type } }, () => ({ content: [] }));
}
server.registerTool("no_parameters", {}, () => ({ content: [] }));
const client = new Client({ name: "lister", version: "1" });
const [near, far] = InMemoryTransport.createLinkedPair();
await Promise.all([server.connect(far), client.connect(near)]);
for (const tool of (await client.listTools()).tools) {
  schemas[`mcp ${tool.name}`] = tool.inputSchema;
}
const lines = Object.entries(schemas).map(([name, schema]) => `${JSON.stringify(name)}: ${JSON.stringify(schema)}`);
console.log(`{\n${lines.join(",\n")}\n}`);
