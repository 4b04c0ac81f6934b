package prompt

import (
	"bytes"
	"cmp"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/cespare/xxhash/v2"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/jsonscan"
)

// Call is what a request to an LLM server says. The zero value is any other request.
type Call struct {
	// Prompt may be nil, and Model empty.
	Prompt *Prompt
	Model  string
	// Repeatable is set if the call changes nothing on a server, and FollowsUp if it needs a response that one has stored.
	Repeatable, FollowsUp bool
}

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

// The paths of chats, completions and embeddings.
var (
	// modelFreeEnds and modelFreePaths need no model in the body: it is in the URL, or the server has only one.
	modelFreeEnds  = strings.Fields(`/chat/completions /v1/completions /v1/embeddings :generateContent :streamGenerateContent`)
	modelFreePaths = strings.Fields(`/completions /completion /infill /embeddings /embedding`)
	// commonEnds are also found in other APIs, where a POST may change something.
	commonEnds = strings.Fields(`/completions /completion /infill /embeddings /embedding /v1/messages /responses
		/api/chat /api/generate /api/embed`)
)

// isInference reports whether a request with a prompt is a chat, a completion or an embedding.
func isInference(path string, namesModel bool) bool {
	endsWith := func(end string) bool { return strings.HasSuffix(path, end) }
	if slices.ContainsFunc(modelFreeEnds, endsWith) || slices.Contains(modelFreePaths, path) {
		return true
	}
	if !slices.ContainsFunc(commonEnds, endsWith) {
		return false
	}
	// Azure has the model in its URL.
	return strings.Contains(path, "/openai/deployments/") || namesModel && !hasNumberedParent(path)
}

// hasNumberedParent reports whether a path leads to a part of some record, as /surveys/7/responses does.
func hasNumberedParent(urlPath string) bool {
	_, err := strconv.ParseUint(path.Base(path.Dir(urlPath)), 10, 64)
	return err == nil
}

// maxModel is the length of the longest name of a model.
const maxModel = 512

// ModelName gives one spelling to the names that servers take for one model.
func ModelName(name string) string {
	return strings.TrimSuffix(strings.TrimPrefix(strings.ToLower(name), "models/"), ":latest")
}

// Read reads a request's body. If that ends at a limit, for which isLimit holds, the prompt is what came before.
func Read(s *jsonscan.Scanner, path string, isLimit func(error) bool) (c Call) {
	// Gemini has the model in its URL, as in /models/NAME:generateContent.
	_, urlModel, _ := strings.Cut(path, "/models/")
	if action := strings.LastIndexByte(urlModel, ':'); action >= 0 {
		urlModel = urlModel[:action]
	}
	c.Model = ModelName(urlModel)
	// The key ends at the first colon, also in a name like gemma3:4b. Anything else would move conversations.
	urlModel, _, _ = strings.Cut(urlModel, ":")
	c.Repeatable = true
	namesModel := false
	var places [parts]*jsonscan.Mark
	for name := range s.Fields() {
		part, known := partOf[string(name)]
		isFirst := known && places[part] == nil && s.Next() != jsonscan.Literal
		if isFirst {
			namesModel = namesModel || part == model && s.Next() == jsonscan.String
			places[part] = new(s.Mark())
		}
		if isFirst && part == messages {
			s.Pass()
		} else {
			c.readField(string(name), s)
		}
	}
	cut := s.Err() != nil
	if cut && !isLimit(s.Err()) {
		return Call{}
	}
	if places[messages] == nil {
		return Call{Model: c.Model}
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
	c.Repeatable = c.Repeatable && !cut && isInference(path, namesModel)
	c.Prompt = r.Prompt()
	c.Prompt.cut = cut
	return c
}

func (c *Call) readField(name string, s *jsonscan.Scanner) {
	given := s.Next() != jsonscan.Literal
	switch name {
	case "model":
		var text []byte
		if s.Next() == jsonscan.String {
			s.Text(func(piece []byte) { text = append(text, piece[:min(len(piece), maxModel-len(text))]...) })
		}
		if s.Err() == nil {
			c.Model = cmp.Or(ModelName(string(text)), c.Model)
		}
	case "background":
		c.Repeatable = c.Repeatable && s.Word() != "true"
	case "conversation", "mcp_servers", "web_search_options":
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

type reader struct {
	*jsonscan.Scanner
	*Builder
	// mayBeBilling is how many more strings are among the first of their part.
	mayBeBilling int
}

func (r *reader) readMessages() {
	r.flush()
	r.opening = xxhash.New()
	if r.Next() != jsonscan.Array {
		r.keepsTail = true
		r.readValue()
		return
	}
	for index := range r.Elements() {
		isMessage, start := r.Next() == jsonscan.Object, r.Mark()
		r.keepsTail = r.keepsTail || index == 0 && !isMessage
		r.readValue()
		if isMessage && r.prompt.Key == "" && r.Err() == nil {
			end := r.Mark()
			r.Seek(start)
			if r.isFromUser() {
				r.EndKey()
			}
			r.Seek(end)
		}
	}
}

// isFromUser also holds for Gemini's message with parts and no role.
func (r *reader) isFromUser() (fromUser bool) {
	for name := range r.Fields() {
		switch string(name) {
		case "role":
			return r.Word() == "user"
		case "parts":
			fromUser = true
		}
	}
	return fromUser
}

var separator = []byte{0}

// readValue adds the strings and numbers in a value. It leaves out names, and the marks that
// a client adds, drops or spells otherwise from turn to turn, as when it wraps a text in a list of parts.
func (r *reader) readValue() {
	add := r.Add
	r.Walk(func(name []byte) bool {
		switch string(name) {
		case "cache_control", "cachePoint", "type":
			r.Skip()
			return true
		case "images":
			for range r.Elements() {
				r.readImage()
			}
			return true
		case "url", "image_url", "data", "file_data":
			if r.Next() == jsonscan.String {
				r.readImage()
				return true
			}
		}
		kind := r.Next()
		if kind == jsonscan.String && r.mayBeBilling > 0 && r.skipBilling() {
			return true
		}
		if kind == jsonscan.String || kind == jsonscan.Number {
			r.Text(add)
			add(separator)
		}
		return true
	})
}

// imageSize is what an image or a file counts as, however long its encoding: about a thousand tokens.
const imageSize = 4 << 10

var padding [imageSize]byte

// readImage reads a string. One too short to be a file counts as the text that it is.
func (r *reader) readImage() {
	hash, size, start := xxhash.New(), 0, r.Mark()
	r.Text(func(piece []byte) {
		n, _ := hash.Write(piece)
		size += n
	})
	switch {
	case r.Err() != nil:
	case size <= imageSize:
		r.Seek(start)
		r.Text(r.Add)
		r.Add(separator)
	default:
		r.Add(hash.Sum(nil))
		r.Add(padding[hash.Size():])
	}
}

// skipBilling reads a string that begins with a coding agent's billing line, which is new at every request and which servers drop.
func (r *reader) skipBilling() bool {
	r.mayBeBilling--
	start := r.Mark()
	isBilling := strings.HasPrefix(r.Word(), "x-anthropic-billing-header:")
	r.Rewind(start)
	if !isBilling {
		return false
	}
	inLine := true
	r.Text(func(piece []byte) {
		if inLine {
			var ended bool
			_, piece, ended = bytes.Cut(piece, []byte("\n"))
			inLine = !ended
		}
		r.Add(piece)
	})
	if !inLine {
		r.Add(separator)
	}
	return true
}

var (
	announcements = [][]byte{[]byte("response.created"), []byte("message_start")}
	delta         = []byte(`"delta"`)
)

// TokenWatch finds the first token in a response. Some servers announce a stream before they have read the prompt.
type TokenWatch struct{ announced bool }

// Sees takes the pieces of the body until it holds.
func (w *TokenWatch) Sees(piece []byte) bool {
	start := piece[:min(len(piece), 256)]
	w.announced = w.announced || slices.ContainsFunc(announcements, func(word []byte) bool { return bytes.Contains(start, word) })
	if w.announced || piece[0] == ':' {
		return bytes.Contains(piece, delta)
	}
	return true
}
