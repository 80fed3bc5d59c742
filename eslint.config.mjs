const globals = "console document fetch globalThis process setTimeout setInterval clearInterval window".split(" ");
const rules = "eqeqeq no-undef no-unreachable no-unused-vars no-var prefer-const no-dupe-keys no-eval".split(" ");

export default [
  { ignores: [".tools/", "target/", "paperclip/plugin/", "examples/sample/"] },
  {
    languageOptions: { globals: Object.fromEntries(globals.map((name) => [name, "readonly"])) },
    rules: Object.fromEntries(rules.map((name) => [name, "error"])),
  },
];
