// The API reference, drawn from the server's OpenAPI schema.

const API = JSON.parse(byId("data").textContent);
const LIMITS = {
  minimum: "at least", exclusiveMinimum: "over", maximum: "at most", exclusiveMaximum: "under",
  maxLength: "length at most", minItems: "length at least", maxItems: "length at most",
};

// Docstrings put code between backticks.
const prose = (text = "") => text.split("`").map((part, index) => (index % 2 ? code(part) : part));
const joined = (parts, separator) => parts.map((part, index) => [index ? separator : null, part]);

function typeOf(schema) {
  const model = schema.$ref?.split("/").at(-1), values = schema.additionalProperties ?? Object.values(schema.patternProperties ?? {})[0];
  if (model) return element("a", { href: `#${model}` }, model);
  if (schema.anyOf) return joined(schema.anyOf.map(typeOf), " or ");
  if (schema.enum) return joined(schema.enum.map((value) => code(JSON.stringify(value))), " or ");
  // Leave out the limits that only keep an integer within 64 bits.
  const limits = Object.keys(LIMITS).filter((name) => schema[name] <= Number.MAX_SAFE_INTEGER).map((name) => `${LIMITS[name]} ${schema[name]}`);
  return [
    schema.type ?? "any",
    limits.length ? element("small", {}, ` (${limits.join(", ")})`) : null,
    schema.items || values?.type || values?.anyOf ? [" of ", typeOf(schema.items ?? values)] : null,
  ];
}

// Returns a table of fields or parameters. Each has a `name`, a `schema`, and whether it is `required`.
function fieldTable(head, fields) {
  const heads = [[head, 16], ["Type", 34], ["Default", 12], ["Meaning", 38]].map(([text, width]) => element("th", { style: `width: ${width}%` }, text));
  const lines = fields.map(({ name, schema, required }) => {
    const fallback = required ? "required" : "default" in schema ? code(JSON.stringify(schema.default)) : null;
    return element("tr", {}, [code(name), typeOf(schema), fallback, prose(schema.description)].map((cell) => element("td", {}, cell)));
  });
  return element("table", {}, element("thead", {}, element("tr", {}, heads)), element("tbody", {}, lines));
}

function routeSection(path, method, route) {
  const bodyOf = ({ content = {} }) => (content["application/json"] ? typeOf(content["application/json"].schema) : Object.keys(content));
  const responses = Object.entries(route.responses).map(([status, response]) =>
    [`${status} `, bodyOf(response), response.description === "Successful Response" ? null : ` (${response.description.toLowerCase()})`]);
  return element("section", {},
    element("h3", {}, code(`${method.toUpperCase()} ${path}`)),
    element("p", {}, prose(route.description)),
    element("p", {}, route.requestBody && ["Body: ", bodyOf(route.requestBody), ". "], "Responses: ", joined(responses, ", "), "."),
    route.parameters && fieldTable("Parameter", route.parameters));
}

function modelSection([id, { description, properties, required = [] }]) {
  const fields = Object.entries(properties).map(([name, schema]) => ({ name, schema, required: required.includes(name) }));
  return element("section", { id }, element("h3", {}, id), element("p", {}, prose(description)), fieldTable("Field", fields));
}

fill("content",
  element("p", { id: "answer" }, "Requests and responses are JSON. ", element("a", { href: "openapi.json" }, "openapi.json"), " has this page's schema."),
  API.components.securitySchemes && element("p", {}, "Send the server's token with each request: ", code("Authorization: Bearer TOKEN")),
  element("h2", {}, "Routes"),
  Object.entries(API.paths).map(([path, routes]) => Object.entries(routes).map(([method, route]) => routeSection(path, method, route))),
  element("h2", {}, "Models"),
  Object.entries(API.components.schemas).map(modelSection),
);
