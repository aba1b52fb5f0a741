// Choosing a call in the flame graph spreads it over the whole width. Choosing it again undoes that.
const flame = document.getElementById("flame");
let chosenCall = null;
const spanOf = (call) => ["--left", "--width"].map((name) => Number(call.style.getPropertyValue(name)));

flame?.addEventListener("click", ({ target }) => {
  if (target === flame) return;
  chosenCall = target === chosenCall ? null : target;
  const [from, span] = chosenCall ? spanOf(chosenCall) : [0, 100];
  flame.style.setProperty("--from", from);
  flame.style.setProperty("--span", span);
  for (const call of flame.children) {
    const [left, width] = spanOf(call);
    call.hidden = Math.min(left + width, from + span) - Math.max(left, from) < 0.01;
  }
  document.getElementById("chosen-call").textContent = target.title;
});
