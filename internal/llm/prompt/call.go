package prompt

import (
	"strconv"
	"strings"
	"time"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/jsonscan"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/llm/catalog"
)

// Call is what a request to an LLM server says. The zero value is any other request.
type Call struct {
	// Prompt may be nil.
	Prompt *Prompt
	// Model is the catalog.Name of ModelAsSent. Both may be empty.
	Model, ModelAsSent string
	// Repeatable is set if the call changes nothing on a server, and FollowsUp if it needs a response that one has stored.
	Repeatable, FollowsUp bool
	// Counts is set if it only counts the prompt's tokens, and IsLookup if it only asks whether the model exists.
	Counts, IsLookup bool
	// Unloads is set for Ollama's order to unload the model.
	Unloads bool
}

// SetModel gives the call the name of its model.
func (c *Call) SetModel(name string) {
	c.ModelAsSent = name[:min(len(name), catalog.MaxName)]
	c.Model = catalog.Name(c.ModelAsSent)
}

// TakesSlot reports whether a server has to run a prompt for the call.
func (c *Call) TakesSlot() bool { return c.Prompt != nil && !c.Counts }

// The parts of a request, in the order in which a server reads them.
const (
	model = iota
	tools
	system
	messages
	parts
)

var partOf = map[string]int{
	"model": model, "tools": tools,
	"system": system, "instructions": system, "systemInstruction": system, "system_instruction": system,
	"messages": messages, "input": messages, "contents": messages, "prompt": messages,
}

// Read reads a request's body. If that ends at a limit, for which isLimit holds, the prompt is what came before.
func Read(s *jsonscan.Scanner, path string, isLimit func(error) bool) (c Call) {
	// Gemini has the model in its URL, as in /models/NAME:generateContent.
	_, urlModel, _ := strings.Cut(path, "/models/")
	if action := strings.LastIndexByte(urlModel, ':'); action >= 0 {
		urlModel = urlModel[:action]
		c.SetModel(urlModel)
	}
	// The key ends at the first colon, also in a name like gemma3:4b. Anything else would move conversations.
	urlModel, _, _ = strings.Cut(urlModel, ":")
	c.Repeatable = true
	namesModel := false
	var ollamas extras
	var places [parts]*jsonscan.Mark
	for name := range s.Fields() {
		part, known := partOf[string(name)]
		isFirst := known && places[part] == nil && s.Next() != jsonscan.Literal
		if isFirst {
			namesModel = namesModel || part == model && s.Next() == jsonscan.String
			places[part] = new(s.Mark())
		}
		switch field := string(name); {
		case isFirst && part == messages:
			s.Pass()
		case field == "name" || field == "keep_alive":
			ollamas.readField(field, s)
		default:
			c.readField(field, s)
		}
	}
	cut := s.Err() != nil
	if cut && !isLimit(s.Err()) {
		return Call{}
	}
	if c.Model == "" && strings.HasSuffix(path, "/api/show") {
		c.SetModel(ollamas.name)
	}
	mayUnload := strings.HasSuffix(path, "/api/generate") || strings.HasSuffix(path, "/api/chat")
	c.Unloads = mayUnload && ollamas.dropsModel && !cut && isEmpty(s, places[messages])
	c.Counts = onlyCounts(path)
	if places[messages] == nil {
		return Call{Model: c.Model, ModelAsSent: c.ModelAsSent, Counts: c.Counts, Unloads: c.Unloads}
	}
	r := &reader{Scanner: s, Builder: NewBuilder()}
	r.Add([]byte(urlModel))
	for part, place := range places {
		if place == nil {
			continue
		}
		s.Rewind(*place)
		r.mayBeBilling = 2
		if part == messages {
			r.readMessages()
		} else {
			r.readValue()
		}
	}
	if s.Err() != nil && !isLimit(s.Err()) {
		return Call{}
	}
	c.Repeatable = c.Repeatable && !cut && IsInference(path, namesModel)
	c.Prompt = r.Prompt()
	c.Prompt.cut = cut
	return c
}

// extras has the fields that matter only in Ollama's own API.
type extras struct {
	// name is the older word for "model".
	name string
	// dropsModel is set by a keep_alive of 0.
	dropsModel bool
}

func (x *extras) readField(name string, s *jsonscan.Scanner) {
	switch kind := s.Next(); {
	case name == "name":
		x.name = readName(s)
	case name == "keep_alive" && kind == jsonscan.Number:
		seconds, err := strconv.ParseFloat(s.Word(), 64)
		x.dropsModel = err == nil && seconds == 0
	case name == "keep_alive" && kind == jsonscan.String:
		duration, err := time.ParseDuration(s.Word())
		x.dropsModel = err == nil && duration == 0
	}
}

// readName returns the start of a string, or "" for any other value.
func readName(s *jsonscan.Scanner) string {
	if s.Next() != jsonscan.String {
		return ""
	}
	var text []byte
	s.Text(func(piece []byte) { text = append(text, piece[:min(len(piece), catalog.MaxName-len(text))]...) })
	if s.Err() != nil {
		return ""
	}
	return string(text)
}

// isEmpty reports whether the string or array at a place has nothing in it. It holds for no place too.
func isEmpty(s *jsonscan.Scanner, place *jsonscan.Mark) bool {
	if place == nil {
		return true
	}
	s.Rewind(*place)
	if s.Next() == jsonscan.String {
		return s.Word() == ""
	}
	for range s.Elements() {
		return false
	}
	return true
}

func (c *Call) readField(name string, s *jsonscan.Scanner) {
	given := s.Next() != jsonscan.Literal
	switch name {
	case "model":
		if model := readName(s); model != "" {
			c.SetModel(model)
		}
	case "background":
		c.Repeatable = c.Repeatable && s.Word() != "true"
	case "conversation", "mcp_servers", "integrations", "web_search_options":
		c.Repeatable = c.Repeatable && !given
	case "previous_response_id":
		c.FollowsUp = given
	case "tools":
		for range s.Elements() {
			c.Repeatable = isClientsTool(s) && c.Repeatable
		}
	}
}

// isClientsTool reports whether the server would only ask for a tool, and not run it.
func isClientsTool(s *jsonscan.Scanner) bool {
	var kind string
	declared := false
	for name := range s.Fields() {
		switch string(name) {
		case "type":
			kind = s.Word()
		case "name", "function", "functionDeclarations", "function_declarations":
			declared = true
		}
	}
	return kind == "function" || kind == "custom" || kind == "" && declared
}
